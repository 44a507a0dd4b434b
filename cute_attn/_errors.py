"""The errors that have types of their own, and how the library's errors get theirs."""

import torch

# These are the starts of the messages in csrc/launch/errors.h.
_UNSUPPORTED, _OUT_OF_MEMORY = "cute_attn: unsupported: ", "CUDA out of memory. cute_attn "


class UnsupportedError(NotImplementedError):
    """A legitimate call that no kernel serves. It is raised before any launch."""


class UnsupportedValueError(UnsupportedError, ValueError):
    """Such a refusal that programs also catch as a ValueError."""


def typed(error: RuntimeError) -> RuntimeError:
    """The error that a RuntimeError of the library stands for, which may be that error itself."""
    if type(error) is RuntimeError:
        message = str(error)
        if message.startswith(_UNSUPPORTED):
            return UnsupportedError(message.replace(_UNSUPPORTED, "cute_attn: ", 1))
        if message.startswith(_OUT_OF_MEMORY):
            return torch.OutOfMemoryError(message)
    return error
