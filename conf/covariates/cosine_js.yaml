columns: [cosine, js]
