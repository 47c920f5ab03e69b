"""The decoder, its weights and its kernels. Nothing outside this package imports Paddle."""

import warnings

# Paddle looks for ccache as it is imported, for C++ extensions that Regatta does not build.
warnings.filterwarnings("ignore", message="No ccache found")
