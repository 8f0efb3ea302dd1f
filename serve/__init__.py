"""The request path: gateway, replica, engines and weights."""
