columns: []
