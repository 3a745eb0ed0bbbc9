"""The backend that runs the torch modules as written."""
