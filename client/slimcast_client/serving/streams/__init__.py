"""Running a model on every frame of a folder, a video or a camera."""
