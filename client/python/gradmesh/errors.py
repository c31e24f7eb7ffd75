"""The exceptions that the client raises, all of which derive from GradmeshError."""


class GradmeshError(Exception):
    """The base class of gradmesh's exceptions."""


class BadInputError(GradmeshError, ValueError):
    """The job, its data or an argument is invalid, so retrying cannot help."""


class AccessError(GradmeshError):
    """The access token is missing, wrong or revoked, or its account lacks the permission."""


class LimitError(GradmeshError):
    """The account has reached a limit of the cluster, such as on queued jobs or on uploads."""


class JobFailedError(GradmeshError):
    """The job was cancelled, or failed for a reason other than invalid input."""


class ClusterError(GradmeshError):
    """The cluster's coordinator is unavailable, or the `gradmesh` program cannot be started."""


class ExportError(GradmeshError):
    """A PyTorch or Keras model cannot be converted to a gradmesh model."""
