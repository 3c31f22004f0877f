"""The binding of Metal on PyObjC."""
