"""Scores of reports, with the controls that show whether they follow the image. No PyTorch."""
