# Recorded from e0fbdc6. Do not edit.
weights_digest: 9a126b69e540b85daf7347459966453d9dd6701a404ddb16f3ef4ea304956a10
files: {headrace/weights/v1/locks/9a126b69e540b85daf7347459966453d9dd6701a404ddb16f3ef4ea304956a10.fetch: '', headrace/weights/v1/locks/9a126b69e540b85daf7347459966453d9dd6701a404ddb16f3ef4ea304956a10.use: '',
  headrace/weights/v1/locks/space: '', headrace/weights/v1/models/9a126b69e540b85daf7347459966453d9dd6701a404ddb16f3ef4ea304956a10/files/config.json: '{"model_type":
    "llama"}', headrace/weights/v1/models/9a126b69e540b85daf7347459966453d9dd6701a404ddb16f3ef4ea304956a10/files/model.safetensors: made-up weights, headrace/weights/v1/models/9a126b69e540b85daf7347459966453d9dd6701a404ddb16f3ef4ea304956a10/index.json: '[["config.json",
    23, "9748bf3f668e3b2c757ccd5613ccc2d6"], ["model.safetensors", 15, "7502e412a98a0d8a5272d6fd67382e99"]]', headrace/weights/v1/sources/d617bf4c48fef199372752898713f357b1e05a20ef5a896acef1b43978b55070: 9a126b69e540b85daf7347459966453d9dd6701a404ddb16f3ef4ea304956a10}
