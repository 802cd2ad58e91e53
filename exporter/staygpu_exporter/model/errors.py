"""How a source fails."""


class SourceError(Exception):
    """A source cannot be read or a call failed. The message is for the user, and names the fix if there is one."""


class ForbiddenError(SourceError):
    """A proxy, a role or an API key forbids the call, so trying again will not help."""


class UnansweredError(SourceError):
    """The connection was accepted, and no answer came in time."""


class NotFoundError(SourceError):
    pass
