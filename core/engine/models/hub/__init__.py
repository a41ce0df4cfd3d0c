"""Finding a model by the name that the user gives, and downloading it."""
