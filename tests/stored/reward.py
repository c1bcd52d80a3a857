def count(prompts, responses):
    return [text.count("a") for text in responses]
