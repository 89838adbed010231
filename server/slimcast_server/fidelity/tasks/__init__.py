"""What a model is for. Start reading at `task.Task`."""
