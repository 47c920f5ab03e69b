"""The HTTP front end. It keeps no state, so any number may run. Each dialect only translates."""
