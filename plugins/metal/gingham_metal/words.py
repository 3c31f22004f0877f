"""What is said of these devices wherever they are listed."""

STANDING = "tested under emulation, not yet on Apple hardware"


def check_command(device: str) -> str:
    return f"gingham check --device {device} --json"
