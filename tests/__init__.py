import os

os.environ["HF_HUB_OFFLINE"] = "1"
# Two test processes share the cores, and threads that spin while they wait would slow both many times over.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
os.environ["OPENBLAS_NUM_THREADS"] = "1"
