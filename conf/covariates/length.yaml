columns: [length]
