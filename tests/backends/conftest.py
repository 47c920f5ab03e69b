import os

# Triton reads this as it is imported. It lets `--kernels cuda` run on a CPU, and changes no other back end.
os.environ["TRITON_INTERPRET"] = "1"
# The check at start takes seconds, so only its own tests ask for it.
os.environ["REGATTA_NO_KERNEL_CHECK"] = "1"
