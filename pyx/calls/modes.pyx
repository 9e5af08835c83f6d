"""The looks at PyTorch's modes that every routed call and every converted module's method takes.

Between two large kernels the interpreter is cold, and these would take as long in Python as a small layer does.
"""

from types import MethodType


cdef class PlainContext:
    """Gives the grad mode and twice the inference mode, or None if calls are being traced, transformed, cast or watched.

    They are if one of `obstacles` returns something true, or a module's variable lacks its value in `settings`, or a
    dispatch mode is not of the `harmless` class.
    """

    cdef tuple obstacles, settings
    cdef object mode_count, modes, is_grad_enabled, is_inference_mode

    def __init__(self, tuple obstacles, tuple settings, mode_count, modes, is_grad_enabled, is_inference_mode):
        self.obstacles, self.settings, self.mode_count, self.modes = obstacles, settings, mode_count, modes
        self.is_grad_enabled, self.is_inference_mode = is_grad_enabled, is_inference_mode

    def __call__(self, harmless):
        for obstacle in self.obstacles:
            if obstacle():
                return None
        for variables, name, value in self.settings:
            if variables[name] != value:
                return None
        if self.mode_count():
            for mode in self.modes():
                if not isinstance(mode, harmless):
                    return None
        return (self.is_grad_enabled() is True) + 2 * (self.is_inference_mode() is True)


cdef class MethodInScope:
    """Gives the bound method that an entry of convdrop/torch/_modules/entries.py stands for.

    It gives None unless that is an ordinary method, and entering another scope would change nothing.
    """

    cdef object mode_count, mode_at, routing, resident, is_outside_function

    def __init__(self, mode_count, mode_at, routing, resident, is_outside_function):
        self.mode_count, self.mode_at, self.routing = mode_count, mode_at, routing
        self.resident, self.is_outside_function = resident, is_outside_function

    def __call__(self, entry):
        mode = self.mode_at(0) if self.mode_count() else None
        if type(mode) is not self.routing:
            return None
        settings = mode.settings
        if settings is self.resident or not entry.takes_self:
            return None
        if settings.strict < entry.strict or settings.outside_function != self.is_outside_function():
            return None
        module = entry.module
        return MethodType(getattr(type(module), entry.name), module)
