"""The optional search for better schedules, among the choices that the scheduler offers."""
