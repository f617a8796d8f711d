"""Tables in GPU memory, and calls on host tables with arrays on a GPU. Imported at the first such use."""
