"""Running a model: sessions, sample inputs, the user's data and timing."""
