"""Model import and export, with one module or package per format."""
