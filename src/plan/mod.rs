//! Pure planning: the rank grid, stages, shards and schedules.
