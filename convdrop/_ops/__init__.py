"""Each primitive beside its derivative rule. Rules call primitives, so every order of derivative exists."""
