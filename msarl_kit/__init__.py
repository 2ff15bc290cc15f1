"""Side jobs: flags, models, worked examples, checkpoints and reports. No name here is promised."""
