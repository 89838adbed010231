"""What the devices report, and the rollouts that go by it."""
