"""What specgui needs of the machine: files, memory, cores, child processes and progress."""
