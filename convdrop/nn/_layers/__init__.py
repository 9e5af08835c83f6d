"""The layers of `nn`, by family. Each holds its arguments and parameters, and calls `nn.functional`."""
