columns: [js]
