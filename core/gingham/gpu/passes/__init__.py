"""What a GPU asks of the compiler (`target`), and its own passes, which make launches fewer."""
