"""The inspector: runs a step again after a fault, slowly, to find the operation, the module and the samples."""
