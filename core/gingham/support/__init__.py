"""What any program needs: files, caches, locks, signals and the size of the machine."""
