"""The exceptions that the client raises."""


class ExportError(Exception):
    """A model cannot be expressed as a Program."""
