"""The measurements: FLOPs, time, memory, numerics, devices, and the hooks of the job itself."""
