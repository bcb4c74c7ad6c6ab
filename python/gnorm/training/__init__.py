"""Recipes and the training loop. Recipes need no PyTorch."""
