"""Models and policies as people have them: from Stable-Baselines3, from MuJoCo, and from logged data."""
