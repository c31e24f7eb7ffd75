"""The exceptions that the client raises."""


class GradmeshError(Exception):
    """The base of the others."""


class BadInputError(GradmeshError, ValueError):
    """The job, its data or an argument is wrong, so trying again cannot help."""


class AccessError(GradmeshError):
    """The token is missing, wrong or revoked, or its account may not do this."""


class LimitError(GradmeshError):
    """The account has reached a limit of the cluster, such as that on its queue or its uploads."""


class JobFailedError(GradmeshError):
    """A job ended without a model for another reason, or was cancelled."""


class ClusterError(GradmeshError):
    """The coordinator gives no service, or the `gradmesh` program cannot be started."""


class ExportError(GradmeshError):
    """A model of PyTorch or Keras cannot be expressed in gradmesh."""
