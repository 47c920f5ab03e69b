"""The launches that make up each of the decoder's calls, with a module for each kind of layer."""
