"""What a user reads of a plan: `TrainPlan`, its printed tables and its chart."""
