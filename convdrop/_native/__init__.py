"""The compiled modules of pyx/."""
