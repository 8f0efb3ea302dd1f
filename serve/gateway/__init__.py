"""The one door: matches a request to a service, queues it, and relays it to a replica."""
