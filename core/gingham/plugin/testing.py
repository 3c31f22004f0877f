"""The conformance kit, for a plugin's tests, its ops' cases and its probes of a driver."""

from gingham.testing import Case, DeviceConformance, Inputs, Mismatch

__all__ = ["Case", "DeviceConformance", "Inputs", "Mismatch"]
