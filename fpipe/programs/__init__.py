"""Programs as data: actions, their notation, the checker, the simulator, passes and pictures. None imports torch."""
