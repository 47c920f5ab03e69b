"""Turns a stored version into the files that transformers or PEFT loads, and takes them to a folder or over HTTP."""
