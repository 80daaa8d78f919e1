"""What every job stands on: devices and precision, processes, files and messages."""
