"""Each kernel description, written in the kernel IR as a routine."""
