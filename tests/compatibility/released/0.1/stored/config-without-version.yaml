{"load_format": "dummy", "platform": "cpu", "max_model_len": 128, "served_model_name": "tiny"}
