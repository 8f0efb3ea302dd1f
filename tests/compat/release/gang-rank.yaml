# Recorded from e0fbdc6. Do not edit.
GET /rank:
  status: 200
  media: application/json
  body:
    boot: <string>
    phase: <string>
    weights_digest: <string>
    cause: <string>
    members: []
