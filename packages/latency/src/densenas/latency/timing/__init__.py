"""What runs on the measured device, together with each backend's `runtime`.

It must work there with Python 3.8, NumPy and the runtime alone.
"""
