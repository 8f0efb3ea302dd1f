# Recorded from e0fbdc6. Do not edit.
{lone_request_s: 0.8207837183980571}
