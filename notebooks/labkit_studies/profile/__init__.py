"""The apparatus and the figures of the `profile` study."""
