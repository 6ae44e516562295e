TensorRTBackend = None
