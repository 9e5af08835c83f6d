"""Derivatives of any order, custom rules, and checks of both."""

from convdrop.autograd import function
from convdrop.autograd._gradcheck import GradcheckError, gradcheck, gradgradcheck
from convdrop.autograd._gradients import backward, grad
from convdrop.autograd.function import Function

__all__ = ["Function", "GradcheckError", "backward", "function", "grad", "gradcheck", "gradgradcheck"]
