import os

# OpenMP reads this when PyTorch is imported. By default an idle thread spins, so on a busy machine it takes the core
# from the very thread that it waits for, and each of an export's many small operations costs a whole time slice.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
